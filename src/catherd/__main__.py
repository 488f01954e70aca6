from catherd.cli import run

run()
