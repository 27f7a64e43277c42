"""`gymreplay schema`: what a config may say, for editors."""


def schema() -> None:
    """Print the JSON Schema of a config, for completion in an editor.

    Save it beside your configs as gymreplay.schema.json, and start each with this line:

    \b
    # yaml-language-server: $schema=./gymreplay.schema.json
    """
    from gymreplay._runs.json_schema import schema_text

    print(schema_text(), end="")
