# catherd run weekly_report --team examples/support

sources:
  tickets: data/tickets.csv
  kb: kb/*.md

agents:
  analyst:
    instructions: You analyse support tickets.
    handles: [top_problems]
    tools: [aggregate]
    sources: [tickets]
  librarian:
    instructions: You find things in a knowledge base.
    handles: [reply_target]
    tools: [search]
    sources: [kb]
  adviser:
    instructions: You advise a support team from its knowledge base.
    handles: [advise]
    tools: [search]
    sources: [kb]

contracts:
  top_problems:
    objective: Count the tickets by category, and find the three largest categories.
    output:
      type: object
      required: [top, tickets]
      properties:
        top:
          type: array
          items:
            type: object
            required: [category, count]
            properties: {category: {type: [string, number, "null"]}, count: {type: integer}}
        tickets: {type: integer}
    must_call: [aggregate]
    grounding:
      # The model picks the query. The harness copies the figures, so they cannot be mistyped.
      aggregate.where: {copy: "null"}
      aggregate.limit: {copy: "3"}
      output.top: {copy: results.aggregate.rows}
      output.tickets: {copy: results.aggregate.count}
    checks:
      # These count again, from the table itself.
      - output.tickets == size(sources.tickets)
      - size(output.top) == math.least(3, size(count_by(sources.tickets, "category")))
      - python: checks:are_the_largest

  reply_target:
    objective: Search for the time within which a ticket must get a first reply, and quote the rule.
    output:
      type: object
      required: [rule]
      properties: {rule: {type: string}}
    must_call: [search]
    grounding:
      output.rule: {quote: 'results.search.map(hit, hit.text)'}
    checks:
      - output.rule.contains("reply")

  advise:
    objective: Search for an article on this problem, and quote its advice. If there is none, answer "No article fits."
    input:
      type: object
      required: [problem]
      properties: {problem: {type: string}}
    output:
      type: object
      required: [problem, article, advice]
      properties:
        problem: {type: string}
        article: {type: [string, "null"]}
        advice: {type: string}
    must_call: [search]
    grounding:
      search.query: {copy: input.problem}
      output.problem: {copy: input.problem}
      # An article fits if it has every word of the problem.
      output.article:
        one_of: >-
          cel.bind(fits, results.search.filter(hit, input.problem.split(" ").all(w, hit.text.lowerAscii().contains(w))),
            size(fits) > 0 ? fits.map(hit, hit.path) : [null])
      output.advice:
        quote: >-
          cel.bind(fits, results.search.filter(hit, input.problem.split(" ").all(w, hit.text.lowerAscii().contains(w))),
            size(fits) > 0 ? fits.map(hit, hit.text) : ["No article fits."])
    checks:
      - 'output.article == null ? output.advice == "No article fits." : sources.kb[output.article].contains(output.advice)'

workflows:
  weekly_report:
    limits: {tokens: 30000, time: 10m}
    steps:
      count:
        contract: top_problems
      target:
        contract: reply_target
      advice:
        contract: advise
        for_each: steps.count.output.top
        input:
          problem: '${{ item.category == null ? "no category" : string(item.category).lowerAscii().replace("_", " ") }}'
    output:
      tickets: ${{ steps.count.output.tickets }}
      top: ${{ steps.count.output.top }}
      advice: ${{ steps.advice.output }}
      reply_target: ${{ steps.target.output.rule }}
