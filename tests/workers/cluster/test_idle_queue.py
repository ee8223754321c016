from ghostgraft.workers.cluster.idle_queue import IdleWorkerQueue


def create_queue(workers):
    queue = IdleWorkerQueue()
    for worker in workers:
        queue.add_worker(worker)
    return queue


def run_batch(queue, job_count, job_seconds):
    """Return the one-letter names of the workers that get the jobs, in order."""
    queue.start_batch(job_count)
    workers = [queue.pop_worker() for _ in range(job_count)]
    for worker in workers:
        queue.add_worker(worker, job_seconds[worker])
    return "".join(workers)


def test_fast_workers_come_first_and_slow_ones_after_the_unmeasured():
    queue = create_queue("abcde")
    job_seconds = {"a": 9, "b": 3, "c": 2, "d": 3, "e": 3}
    assert run_batch(queue, 3, job_seconds) == "abc"
    order = run_batch(queue, 5, job_seconds)
    assert (order[0], order[-1]) == ("c", "a")


def test_single_job_batches_stay_on_one_worker_until_it_is_removed():
    queue = create_queue("abc")
    job_seconds = {"a": 3, "b": 2, "c": 1}
    assert [run_batch(queue, job_count, job_seconds) for job_count in (1, 1, 3, 1)] == ["a", "a", "bca", "a"]
    queue.remove_worker("a")
    assert [run_batch(queue, 1, job_seconds) for _ in range(2)] == ["c", "c"]
