from tandemfit._cli import main

main(prog_name="tandemfit")
