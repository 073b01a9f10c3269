from lowering.cli.main import main

main(prog_name="acc")
