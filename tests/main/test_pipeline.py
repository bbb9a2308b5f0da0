import itertools
import queue
import threading
from contextlib import closing

import numpy as np
import pytest

from strata.errors import StrataError
from strata.link.batch import Span
from strata.main.stages.local import LocalStage
from strata.main.stages.pipeline import Pipeline
from strata.main.stages.remote import connect_stages
from tests.support.stand_in_stage import MODEL, StandInStage, batch_of, chunk, hanging, running_worker


@pytest.fixture(scope="module")
def addresses():
    with running_worker("--stage-begin", 1, "--stage-end", 3) as front, running_worker("--stage-begin", 3) as back:
        yield [front.address, back.address]


@pytest.fixture(params=["whole", "split", "workers"])
def pipeline(request, addresses):
    if request.param == "whole":
        stages = [LocalStage(StandInStage())]
    elif request.param == "split":
        stages = [LocalStage(StandInStage(end=2)), LocalStage(StandInStage(begin=2))]
    else:
        stages = [LocalStage(StandInStage(end=1)), *connect_stages(addresses, MODEL)]
    with closing(Pipeline(stages)) as pipeline:
        yield pipeline


def run(pipeline, batch):
    pipeline.submit(batch, is_alone=True)
    return pipeline.collect()


def test_any_split_gives_the_rows_of_one_stage(pipeline):
    whole = StandInStage()
    chunks = [chunk(position, 5) for position in range(0, 100, 5)]
    for batch, rows in zip(chunks, pipeline.stream(chunks), strict=True):
        np.testing.assert_array_equal(rows, whole.run(batch))
    window = batch_of(Span(2, 0, 3, 3, 0), Span(0, 100, 4, 1, 2))
    np.testing.assert_array_equal(run(pipeline, window), whole.run(window))


def test_a_timed_batch_has_the_kernels_of_every_stage_wherever_it_runs(pipeline):
    rows, kernels = pipeline.run_timed(chunk(0, 3))
    np.testing.assert_array_equal(rows, StandInStage().run(chunk(0, 3)))
    assert kernels == [{"stand_in.mix": 0.25}] * len(pipeline.stages)


def test_a_batchs_wait_for_experts_is_that_of_all_its_stages(pipeline):
    for _ in pipeline.stream([chunk(0, 3), chunk(3, 3)]):
        assert pipeline.expert_wait_s == 0.5 * len(pipeline.stages)


def test_an_abandoned_stream_reads_little_ahead_and_finishes_what_it_took(pipeline):
    positions = itertools.count()
    stream = pipeline.stream(chunk(position, 1) for position in positions)
    next(stream)
    stream.close()
    list(pipeline.stream(()))
    num_taken = next(positions)
    assert num_taken <= pipeline.depth
    whole = StandInStage()
    expected = [whole.run(chunk(position, 1)) for position in range(num_taken + 1)]
    np.testing.assert_array_equal(run(pipeline, chunk(num_taken, 1)), expected[-1])


def test_an_error_reaches_the_caller_in_its_turn(pipeline):
    stream = pipeline.stream([chunk(0, 2), chunk(7, 2), chunk(9, 2)])
    assert len(next(stream)) == 1
    with pytest.raises(StrataError, match="position 2, not 7"):
        next(stream)
    pipeline.abandon("the test is over.")
    for stage in pipeline.stages:
        stage.relink(60)
    fresh = batch_of(Span(0, 0, 3, 3, 3, reset=True))
    np.testing.assert_array_equal(run(pipeline, fresh), StandInStage().run(fresh))


def test_a_wait_that_is_interrupted_leaves_no_rows_for_a_later_batch(monkeypatch):
    class Interrupted(queue.SimpleQueue):
        def get(self):
            if threading.current_thread() is threading.main_thread() and interruptions:
                raise interruptions.pop()
            return super().get()

    interruptions = [KeyboardInterrupt()]
    monkeypatch.setattr(queue, "SimpleQueue", Interrupted)
    with closing(Pipeline([LocalStage(StandInStage())])) as pipeline:
        with pytest.raises(KeyboardInterrupt):
            list(pipeline.stream([chunk(0, 2), chunk(2, 2)]))
        pipeline.abandon("it was interrupted.")
    assert pipeline._arrivals[-1].get() is None, "the end of the relays comes next"


def test_successive_chunks_are_in_different_stages_at_once():
    meeting = threading.Barrier(2, timeout=30)

    class Meeting(StandInStage):
        def run(self, batch):
            if (self.info.begin, batch.spans[0].position) in ((0, 1), (3, 0)):
                meeting.wait()
            return super().run(batch)

    stages = [Meeting(end=3), Meeting(begin=3)]
    with closing(Pipeline([*map(LocalStage, stages)])) as pipeline:
        assert len(list(pipeline.stream([chunk(0, 1), chunk(1, 1)]))) == 2
    assert all(stage.closed for stage in stages)


def test_the_next_chunk_is_gathered_while_a_stage_in_this_process_runs():
    meeting = threading.Barrier(2, timeout=30)

    class Meeting(StandInStage):
        def run(self, batch):
            if batch.spans[0].position < 3:
                meeting.wait()
            return super().run(batch)

    def batches():
        for position in range(4):
            if position:
                meeting.wait()
            yield chunk(position, 1)

    with closing(Pipeline([LocalStage(Meeting())])) as pipeline:
        assert len(list(pipeline.stream(batches()))) == 4


def test_closing_does_not_wait_for_a_worker():
    def batches():
        yield hanging(600)
        assert worker.stdout.readline() == "hanging\n"
        raise KeyboardInterrupt

    with (
        running_worker() as worker,
        pytest.raises(KeyboardInterrupt),
        closing(Pipeline(connect_stages([worker.address], MODEL))) as pipeline,
    ):
        list(pipeline.stream(batches()))
