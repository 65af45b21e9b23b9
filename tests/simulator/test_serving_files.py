import json

import pytest

from oarlock.simulator.faults import NodeEvent, read_faults, within
from oarlock.simulator.serving.profiles import read_profile
from oarlock.simulator.serving.workload import read_rates, read_requests
from oarlock.simulator.table import TraceError
from tests.autoscaler.rig import ENGINE, traffic

CSV = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50.7500000,1396,9\n"
)
ROWS = [
    {"timestamp": 1000, "input_length": 374, "output_length": 44},
    {"timestamp": 5250, "input_length": 1396, "output_length": 9},
]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file"):
        (tmp_path / name).write_text(text, newline="")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeffRequests\r\n\r\n" + CSV.replace(",", ";").replace("\n", "\r\n").lower(),
        *(CSV.replace("2023-11-16", date) for date in ("2023/11/16", "16.11.2023", "11/16/2023")),
        CSV.replace(" 18:15:50.7500000", "T19:15:50.75+01:00"),
        "\n".join(map(json.dumps, reversed(ROWS))),
        "\ufeff" + json.dumps(ROWS, indent=2),
    ],
)
def test_a_request_trace_reads_the_same_however_it_was_saved(saved, text):
    workload = read_requests(saved(text))
    assert [each.tolist() for each in (workload.arrivals, workload.prompts, workload.outputs)] == [
        [0, 4.25],
        [374, 1396],
        [44, 9],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2023-11-16", "01/02/2023"), "line 2: .*order of day and month"),
        (CSV.replace("1396", "-5"), "line 3: ContextTokens"),
        (CSV.replace("2023-11-16 18:15:50", "2033-11-16 18:15:50"), "more than 400 days"),
        (CSV.splitlines()[0], "no requests"),
        (json.dumps(ROWS[0]) + '\n{"timestamp": 5}', "line 2: no input_length"),
        (json.dumps(ROWS[0]) + '\n{"timestamp": 5, ', "line 2: not JSON"),
        ('{"a":' * 100_000, "line 1: not JSON"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_request_trace_is_refused_with_the_line(saved, text, message):
    with pytest.raises(TraceError, match=message):
        read_requests(saved(text))


def test_requests_are_drawn_under_the_curve_at_the_chosen_peak(saved):
    curve = read_rates(saved("time_s,requests_per_s\n100,50\n1100,50\n2100,200\n3100,200\n")).part(0, 1)
    drawn = traffic((100, 1)).under(curve, peak=8, seed=0)
    assert drawn.seconds == 4000
    assert (drawn.arrivals < 1000).sum() == pytest.approx(2000, rel=0.1)
    assert (drawn.arrivals > 3000).sum() == pytest.approx(8000, rel=0.05)
    with pytest.raises(TraceError, match="ends on day"):
        read_rates(saved("time_s,requests_per_s\n0,1\n60,1\n")).part(3, 1)


def test_a_profile_of_whole_runs_gives_its_engine_back_despite_a_run_that_was_cut_short(saved):
    lines = ["model,hardware,tensor_parallel,prompt_size,batch_size,token_size,prompt_time,token_time"]
    for prompt, batch in ((128, 1), (512, 1), (4096, 1), (8192, 1), (512, 8), (512, 32)):
        prefill = ENGINE.per_prompt + batch * (ENGINE.prefill_seconds(prompt) - ENGINE.per_prompt)
        step = ENGINE.step_seconds(batch, batch * (prompt + 50))
        lines.append(f"m,gpu,2,{prompt},{batch},100,{prefill * 1000},{step * 1000}")
    path = saved("\n".join([*lines, "m,gpu,2,512,64,100,50,10", "m,gpu-pcap,2,512,1,100,9999,9999"]))
    timing = read_profile([path], kv_tokens=1000).timing
    assert (timing.name, timing.gpus) == ("m/gpu/2", 2)
    assert timing.prefill_seconds(3000) == pytest.approx(ENGINE.prefill_seconds(3000), rel=1e-3)
    assert timing.step_seconds(50, 9e4) == pytest.approx(ENGINE.step_seconds(50, 9e4), rel=1e-3)
    with pytest.raises(TraceError, match="give --kv-tokens"):
        read_profile([path])


def test_a_prefill_and_a_decode_profile_give_the_engine_and_its_cache_in_either_order(saved):
    prefill = [f"{tokens},{ENGINE.prefill_seconds(tokens) * 1000}" for tokens in (100, 2000, 9000)]
    decode = []
    for batch, context in ((1, 500), (100, 500), (10, 9000)):
        step = ENGINE.step_seconds(batch, batch * context)
        decode.append(f"{batch * context / ENGINE.kv_tokens},{context},{step * 1000},{batch / step}")
    first = saved("\n".join(["kv_usage,context_tokens,inter_token_ms,tokens_per_s", *decode]), "decode")
    timing = read_profile([first, saved("\n".join(["prompt_tokens,ttft_ms", *prefill]), "prefill")]).timing
    assert timing.kv_tokens == ENGINE.kv_tokens
    assert timing.step_seconds(50, 9e4) == pytest.approx(ENGINE.step_seconds(50, 9e4), rel=1e-3)
    with pytest.raises(TraceError, match="give --profile twice"):
        read_profile([first])


def test_overlapping_faults_are_one_outage_and_every_outage_ends(saved):
    changes = ((1, "start"), (2, "start"), (3, "end"), (4, "end"), (5, "start"))
    path = saved(
        json.dumps([{"node_id": "a", "event_time": day, "event_type": f"fault_{kind}"} for day, kind in changes])
    )
    expected = [NodeEvent(day * 86_400, 0, down) for day, down in ((1, True), (4, False), (5, True), (6, False))]
    assert within(read_faults(path), 0, 6 * 86_400, nodes=1) == expected
