"""All that a client can tell from a stream, apart from how it was cut into chunks."""

from oarlock_workers.router.transcript import pieces


def received(reply):
    found = {"done": reply.done, "heads": len({(each.get("id"), each.get("model")) for each in reply.documents})}
    for document in reply.documents:
        if usage := document.get("usage"):
            found.setdefault("usage", []).append({name: usage[name] for name in usage if name.endswith("_tokens")})
        for choice in document.get("choices", ()):
            index, logprobs = choice["index"], choice.get("logprobs") or {}
            for name, text in pieces(choice):
                found[index, name] = found.get((index, name), "") + text
            lists = {
                "tokens": logprobs.get("tokens") or [each["token"] for each in logprobs.get("content", ())],
                "offsets": logprobs.get("text_offset"),
                "ids": choice.get("token_ids"),
                "stop": choice.get("stop_reason"),
            }
            for name, values in lists.items():
                found.setdefault((index, name), []).extend(values or ())
    return found
