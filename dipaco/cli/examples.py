"""The examples at the end of each --help."""

EXAMPLES = {
    "demo": ["demo", "demo --data texts/ --out my-run"],
    "join": [
        "join --initial-peers ADDR",
        "join --initial-peers ADDR --name Ada --hours 22-7 --max-upload-mbit 10",
        "join",
    ],
    "pause": ["pause"],
    "resume": ["resume"],
    "doctor": ["doctor", "doctor --initial-peers ADDR"],
    "dashboard": ["dashboard --initial-peers ADDR", "dashboard --initial-peers ADDR --tensorboard curves"],
    "status": ["status --initial-peers ADDR --json", "status my-run --csv loss.csv --plot loss.png"],
    "config": ["config consumer --write my-run.toml", "config my-run.toml"],
    "init": ["init my-run --config demo --data texts/", "init my-run --config my-run.toml --data c4 --no-prepare"],
    "prepare": ["prepare my-run", "prepare my-run --num-shards 8 --shard-id 0"],
    "bootstrap": ["bootstrap my-run", "bootstrap --initial-peers ADDR --metrics 9464"],
    "train": ["train my-run", "train my-run --device all"],
    "publish": [
        "publish my-run s3://BUCKET/my-run --expose-text",
        "publish open-run /srv/www/run --public-url https://HOST/run",
    ],
    "invite": ["invite my-run --days 7"],
    "revoke": ["revoke my-run KEY"],
    "amend": [
        "amend my-run --set training.tokens_per_path=2e9",
        "amend my-run --back-to 3",
        "amend my-run --replace-ticket",
    ],
    "grow": ["grow my-run --experts 4,4"],
    "reshard": ["reshard my-run"],
    "pull": ["pull result --initial-peers ADDR"],
    "eval": ["eval result", "eval my-run --milestone 0", "eval result --data other-texts/ --json"],
    "generate": ["generate result 'Once upon a time' --tokens 100"],
    "export": ["export result --path 0,1 --out model"],
    "recover": ["recover result", "recover result --out other-result"],
    "verify": ["verify result"],
}
FIRST_STEPS = ("demo", "join", "init", "bootstrap")
EXIT_CODES = "exit codes: 0 done, 1 refused or failed, 2 malformed command, 130 stopped"


def examples_for(command: str | None) -> str:
    lines = EXAMPLES[command] if command else [EXAMPLES[each][0] for each in FIRST_STEPS]
    text = "\n".join(["examples:", *(f"  dipaco-peer {line}" for line in lines)])
    return text if command else f"{text}\n\n{EXIT_CODES}"
