# catherd run brief --team examples/research
# The company is made up. Its sources differ on `employees`, agree on `revenue`, and say nothing of `patents`.

sources:
  press: press/*.md
  filings: filings/*.md

agents:
  press_researcher:
    instructions: You find facts about a company in the press.
    handles: [find]
    tools: [search]
    sources: [press]
  filings_researcher:
    instructions: You find facts about a company in its filings.
    handles: [find]
    tools: [search]
    sources: [filings]
  analyst:
    run: tools:cross_check
    effect: read
    handles: [cross_check]
  writer:
    instructions: You write short, plain answers. You never invent a fact.
    handles: [write]

contracts:
  brief:
    input:
      type: object
      properties:
        topics: {type: array, items: {type: string}, maxItems: 20, default: [employees, patents]}

  find:
    objective: Search for "${{ input.topic }}", and quote the sentence that gives the figure.
    output:
      type: object
      required: [fact, source, date]
      properties:
        fact: {type: [string, "null"]}
        source: {type: [string, "null"]}
        date: {type: [string, "null"], format: date}
    must_call: [search]
    grounding:
      search.query: {copy: input.topic}
      output.fact: {quote: 'results.search.map(hit, hit.text)'}
      # The harness finds where the quote stands, and reads the date off the file's name.
      output.source:
        copy: 'output.fact == null ? null : results.search.filter(hit, hit.text.contains(output.fact))[0].path'
      output.date:
        copy: 'output.source == null ? dyn(null) : output.source.split("/")[1].substring(0, 10)'
    checks:
      - 'output.fact == null ? size(results.search) == 0 : output.fact.contains(input.topic)'

  cross_check:
    output:
      type: object
      required: [standing, fact, source, date]
      properties:
        standing: {enum: [confirmed, disputed, one source, unknown]}
        fact: {type: string}
        source: {type: [string, "null"]}
        date: {type: [string, "null"]}
    checks:
      - output.standing == "unknown" || input.findings.exists(f, f.fact == output.fact && f.source == output.source)

  write:
    objective: 'Give the figure for ${{ input.topic }}, with its unit, from the fact alone. With no fact, answer "unknown".'
    output:
      type: object
      required: [answer]
      properties: {answer: {type: string, maxLength: 100}}
    checks:
      - python: tools:invents_nothing

workflows:
  topic:
    steps:
      press: {contract: find, agent: press_researcher, input: "${{ input }}"}
      filings: {contract: find, agent: filings_researcher, input: "${{ input }}"}
      check:
        contract: cross_check
        input: {findings: "${{ [steps.press.output, steps.filings.output] }}"}
      write:
        contract: write
        input: {topic: "${{ input.topic }}", fact: "${{ steps.check.output.fact }}"}
    output:
      topic: ${{ input.topic }}
      answer: ${{ steps.write.output.answer }}
      evidence: ${{ steps.check.output }}

  research:
    handles: [brief]
    steps:
      topics: {contract: topic, for_each: input.topics, input: {topic: "${{ item }}"}}
    output: {brief: "${{ steps.topics.output }}"}
