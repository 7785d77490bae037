"""Use the chat client on its own to get three independent replies to one maze prompt. A second run reads the cache.

python examples/chat_client.py --base-url http://localhost:8080/v1 --model MODEL
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # find the modules without installing collabgap

import llm


def main(base_url: str, model: str, cache: str = "replies.sqlite") -> None:
    situation = llm.Situation(grid=["@.?", "#?.", "?#*"], moves=[])
    prompt = llm.prompt(situation, "action")
    with closing(llm.Client(model, base_url, cache=cache)) as client:
        replies = client.map(lambda draw: client.ask(prompt, draw), range(3))

    for reply in replies:
        move = llm.read_move(reply.text)  # a one-hot move, or None if the reply is unreadable
        print("unreadable" if move is None else llm.MOVES[move.argmax()])
    print(f"{client.usage['calls']} calls, {client.usage['sent']} requests sent, {client.usage['tokens']} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    main(**vars(parser.parse_args()))
