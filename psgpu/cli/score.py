"""The entry point of psgpu-score. It imports next to nothing, as a Ctrl-C until `run_command` gives a traceback."""

from psgpu.cli.entry import run_command


def main() -> None:
    run_command("psgpu.cli.score_command")


if __name__ == "__main__":
    main()
