# catherd run develop --team examples/coder
# It needs a sandbox: bubblewrap, or the extra `sandbox`.

agents:
  coder:
    instructions: You write short, correct Python functions.
    handles: [implement]
  tester:
    run: tools:try_unseen_cases
    effect: read
    handles: [test]
    tools: [run_python]

contracts:
  develop:
    input:
      type: object
      properties:
        task:
          type: string
          default: Write the function is_palindrome(text), which ignores letter case.
        tests:
          description: Conditions that the coder is shown.
          type: array
          items: {type: string}
          default: ["is_palindrome('Level')", "not is_palindrome('cat')"]
        unseen:
          description: Conditions that only the tester has.
          type: array
          items: {type: string}
          default: ["is_palindrome('')", "is_palindrome('aBbA')", "not is_palindrome('ab')"]

  implement:
    objective: ${{ input.task }} Then call final_answer with its Python source code.
    output:
      type: object
      required: [code]
      properties: {code: {type: string, maxLength: 900}}
    checks:
      - python: tools:passes_its_tests

  test:
    must_call: [run_python]
    checks:
      # Judged by what the sandbox printed, and not by the tester's word.
      - {cel: 'results.run_python.stdout.endsWith("passed\n")', message: An unseen test failed.}

workflows:
  code_and_test:
    handles: [develop]
    steps:
      code:
        contract: implement
        input: {task: "${{ input.task }}", tests: "${{ input.tests }}"}
      test:
        contract: test
        input: {code: "${{ steps.code.output.code }}", tests: "${{ input.unseen }}"}
    output:
      code: ${{ steps.code.output.code }}
      unseen_tests_passed: ${{ steps.test.output.passed }}
