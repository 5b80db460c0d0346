from perdure.adapters.cli import main

main(prog_name="perdure")
