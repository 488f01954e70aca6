# catherd run refund_desk --team examples/refunds --input '{"order": "A1", "complaint": "It arrived broken."}'
# Order A2 needs an approval. The customer of A3 cannot be told, so the refund is taken back. A4 is too old.

resources:
  books: {make: tools:Books, args: {path: '${{ env.?REFUNDS_BOOKS.orValue(".catherd/books.jsonl") }}'}}

agents:
  triage:
    run: tools:triage
    effect: read
    handles: [triage]
    tools: [find_order]
  analyst:
    instructions: You read customers' complaints.
    handles: [assess]
  cashier:
    instructions: You pay refunds.
    handles: [pay]
    tools: [refund]
  mailer:
    run: tools:send_receipt
    handles: [notify]

contracts:
  request:
    input:
      type: object
      required: [order, complaint]
      properties: {order: {type: string}, complaint: {type: string, maxLength: 2000}}

  triage:
    output:
      type: object
      required: [eligible, why]
      properties: {eligible: {type: boolean}, why: {type: string}, total: {type: number}, email: {type: string}}

  assess:
    objective: Say what kind of complaint this is.
    output:
      type: object
      required: [cause]
      properties: {cause: {enum: [damaged, late, wrong item, other]}}
    recovery: {default: {cause: other}}

  pay:
    objective: Refund the order.
    output:
      type: object
      required: [receipt, amount]
      properties: {receipt: {type: string}, amount: {type: number}}
    must_call: [refund]
    grounding:
      refund.order: {one_of: "[input.order]"}
      refund.amount: {one_of: "[input.amount]"}
      output.receipt: {copy: results.refund.receipt}
      output.amount: {copy: results.refund.amount}
    limits: {calls: {refund: 1}}

  notify:
    recovery: {retries: 1, backoff: 100ms}

workflows:
  refund_desk:
    handles: [request]
    limits: {tokens: 20000}
    steps:
      triage:
        contract: triage
        input: ${{ input }}
      assess:
        contract: assess
        when: steps.triage.output.eligible
        input: {complaint: "${{ input.complaint }}"}
      pay:
        contract: pay
        needs: [assess]
        input: {order: "${{ input.order }}", amount: "${{ steps.triage.output.total }}"}
      tell:
        contract: notify
        input: {email: "${{ steps.triage.output.email }}", paid: "${{ steps.pay.output }}"}
    output:
      why: ${{ steps.triage.output.why }}
      assessment: ${{ steps.assess.output }}
      refund: ${{ steps.pay.output }}
