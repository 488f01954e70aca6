# Check it with `catherd check`, and run it with:
#   catherd run answer --input '{"question": "Where is my order A1?"}'

models:
  default: local   # or openai:NAME, or {provider: openai-compatible, base_url: ..., name: ...}

agents:
  clerk:
    instructions: You answer questions about orders.
    handles: [answer]
    tools: [find_order]

contracts:
  answer:
    objective: Look the order up, and tell the customer in one sentence where it is.
    input:
      type: object
      properties:
        question: {type: string, default: Where is my order A1?}
    output:
      type: object
      required: [status, reply]
      properties:
        status: {type: string}
        reply: {type: string, maxLength: 300}
    must_call: [find_order]
    grounding:
      # The harness copies this field from the tool's result, so the model cannot get it wrong.
      output.status: {copy: results.find_order.status}
    checks:
      - size(output.reply) > 0
