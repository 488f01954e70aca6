agents:
  cashier: {handles: [pay], tools: [refund]}
contracts:
  pay: {objective: Refund the order., must_call: [refund]}
workflows:
  desk:
    steps:
      pay: {contract: pay, input: "${{ input }}"}
