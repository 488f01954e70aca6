# catherd publish order.placed --team examples/orders --key A1 \
#   --payload '{"order": "A1", "item": "lamp", "quantity": 2, "note": "No hurry, I can wait."}'
# No workflow joins these agents: each acts on the events that it hears. Chairs are in stock, and lamps are not.
# An order for more than 10 goes to a person.

agents:
  warehouse:
    run: tools:check_stock
    effect: read
    handles: [check_stock]
    tools: [reserve]
    emits: [stock.reserved, stock.short, order.escalated]
  shipper:
    run: tools:ship
    effect: read
    handles: [ship]
    tools: [book_parcel]
    emits: [customer.shipped]
  planner:
    instructions: You deal with orders for items that are out of stock.
    handles: [plan]
    emits: [customer.wants_to_wait, customer.wants_to_cancel]
  manager:
    run: tools:hand_over
    effect: read
    handles: [decide]
  mailer:
    run: tools:tell
    handles: [tell]

contracts:
  check_stock:
    on: [order.placed]
    input: &order
      type: object
      required: [order, item, quantity, note]
      properties:
        order: {type: string}
        item: {enum: [chair, lamp]}
        quantity: {type: integer, minimum: 1}
        note: {type: string, maxLength: 500}
    must_emit: {order.escalated: input.quantity > 10}

  ship:
    on: [stock.reserved]
    input: *order

  decide:
    on: [order.escalated]
    input: *order
    output: &decision
      type: object
      required: [decision]
      properties: {decision: {type: string}}

  # The contract holds the model to one event about the right order. No check can prove that it read the note rightly.
  plan:
    on: [stock.short]
    input: *order
    objective: 'The customer wrote: "${{ input.note }}" Emit the topic that says what the customer wants.'
    output: *decision
    must_call: [emit]
    grounding:
      emit.payload: {copy: '{"order": input.order}'}
      emit.key: {copy: input.order}
      output.decision: {copy: 'calls[0].args.topic'}
    limits: {calls: {emit: 1}}

  tell:
    on: [customer.*]
    input:
      type: object
      required: [order]
      properties: {order: {type: string}}
