from catherd.cli import main

main()
