"""Ray Data's own tasks and write planner, run in this process."""

import numpy as np
from ray import cloudpickle
from ray.data._internal.execution.interfaces import TaskContext
from ray.data._internal.planner.plan_write_op import generate_write_fn
from ray.data.datasource import WriteResult


def shipped(thing):
    return cloudpickle.loads(cloudpickle.dumps(thing))


def read(source, parallelism, **options):
    """The blocks of each task."""
    tasks = source.get_read_tasks(parallelism, **{"per_task_row_limit": None, "data_context": None, **options})
    blocks = [shipped(list(shipped(task)())) for task in tasks]
    assert [task.metadata.num_rows for task in tasks] == [sum(map(len, each)) for each in blocks]
    return blocks


def attempt(sink, number, blocks):
    context = TaskContext(number, "Write")
    written = list(generate_write_fn(shipped(sink))(iter(blocks), context))
    return WriteResult(sum(map(len, written)), 0, [shipped(context.kwargs["_datasink_write_return"])])


def write(sink, tasks):
    """As `Dataset.write_datasink` does, with the tasks ending in reverse order."""
    try:
        sink.on_write_start()
        results = [attempt(sink, number, blocks) for number, blocks in reversed(list(enumerate(tasks)))]
        sink.on_write_complete(WriteResult.combine(*results))
    except Exception as error:
        sink.on_write_failed(error)
        raise


def contents(store):
    def exactly(row):
        return row if isinstance(row, str | bytes) else (row.dtype, row.shape, row.tobytes())

    return {key: [exactly(row) for row in store[key][np.arange(len(store))]] for key in store.keys(True, True)}
