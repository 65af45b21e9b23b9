import asyncio

from oarlock.controllers.workqueue import WorkQueue


async def test_wake_ups_during_a_run_make_one_more_run_and_none_in_parallel():
    queue, started, finish = WorkQueue(), asyncio.Queue(), asyncio.Queue()

    async def work(key):
        started.put_nowait(key)
        if key == "slow":
            await finish.get()

    running = asyncio.create_task(queue.run(work, workers=4))
    queue.add("slow")
    assert await started.get() == "slow"
    for key in ("slow", "slow", "other"):
        queue.add(key)
    assert await started.get() == "other"
    finish.put_nowait(None)
    assert await started.get() == "slow"
    finish.put_nowait(None)
    queue.add("last", after=0.01)
    assert await started.get() == "last"
    running.cancel()


async def test_failing_work_is_tried_again_and_does_not_hold_up_the_rest():
    queue, tried = WorkQueue(), asyncio.Queue()

    async def work(key):
        tried.put_nowait(key)
        if key == "bad":
            raise ValueError(key)

    running = asyncio.create_task(queue.run(work, workers=1))
    queue.add("bad")
    queue.add("good")
    assert [await tried.get() for _ in range(3)] == ["bad", "good", "bad"]
    running.cancel()
