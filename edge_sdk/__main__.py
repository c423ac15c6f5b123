"""Where the `edge-sdk` command starts."""


def main() -> None:
    try:
        from edge_sdk import cli
    except KeyboardInterrupt:  # once it runs, click answers Ctrl-C in the same words
        raise SystemExit("\nAborted!") from None
    cli.main(prog_name="edge-sdk")


if __name__ == "__main__":
    main()
