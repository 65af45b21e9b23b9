"""Training and serving trade a GPU on a full cluster, with real vLLM and real training. It is the demo's second act."""

from itertools import groupby

import pytest

from oarlock.demo import first_act, second_act


@pytest.mark.timeout(900)
def test_training_hands_a_gpu_to_serving_and_takes_it_back_losing_no_step_and_failing_no_request(demo, record_property):
    story = second_act.trade_gpus(demo.stage)

    assert "decode 1 to 2" in story.explanation and "requests/s" in story.explanation
    assert story.new_replica_tokens > 0
    assert story.answered > 0 and story.failures == []
    numbers = [number for number, _ in story.steps]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    assert [size for size, _ in groupby(size for _, size in story.steps)][-3:] == [4, 3, 4]
    record_property("seconds_from_decision_to_freed_gpu", story.start_up["GPU freed"])
    demo.stage.wait_for({f"servingdeployment/{first_act.DEPLOYMENT}": "Ready"})
