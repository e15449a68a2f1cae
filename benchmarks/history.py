"""Where the time of a request with 400 messages goes."""

import cProfile
import pstats

from benchmarks import clients, payloads
from benchmarks.measure import Row, show

STAGES = {
    "reading LangChain's messages": ["read_history"],
    "pairing calls with results, and other repairs": ["repair_history"],
    "writing the protocol's dicts": ["request_body"],
    "LangChain's own passes over the messages": [
        "_convert_input",
        "_format_for_tracing",
        "_normalize_messages",
    ],
}


def run():
    model = clients.chat_toolwire(payloads.text_stream(1)).bind_tools(payloads.TOOLS)
    history = payloads.history(400)
    model.invoke(history)
    with cProfile.Profile() as profile:
        for _ in range(50):
            model.invoke(history)
    stats = pstats.Stats(profile).get_stats_profile()
    shares = {
        stage: 100 * sum(stats.func_profiles[name].cumtime for name in names) / stats.total_tt
        for stage, names in STAGES.items()
    }
    shares["all else: JSON, HTTP, the reply and callbacks"] = 100 - sum(shares.values())
    return [Row(stage, "% of the time", share, {}) for stage, share in shares.items()]


if __name__ == "__main__":
    show(run())
