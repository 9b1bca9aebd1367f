"""The pretend GPU must refuse what a real one would get wrong, or the tests that run on it prove nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def counts(pretend):
    return {kind: count for kind, count in pretend.totals(pretend.take_events()).items() if count}


def test_devices_do_not_mix(pretend):
    with pytest.raises(RuntimeError, match="both the host and the device"):
        torch.ones(2, device=pretend.DEVICE) + torch.ones(2)


def test_only_pinned_memory_is_copied_without_blocking_and_every_thread_counts(pretend):
    with ThreadPoolExecutor(1) as thread:
        for source in (torch.ones(2), torch.ones(2).pin_memory()):
            thread.submit(source.to, pretend.DEVICE, non_blocking=True).result()
    assert counts(pretend) == {"blocking uploads": 1, "async copies": 1}


def test_a_download_arrives_only_with_a_wait(pretend):
    arriving = torch.ones(2, device=pretend.DEVICE).to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert arriving.tolist() == [1, 1]


def test_the_source_of_an_upload_must_stay_until_a_wait(pretend):
    source = torch.ones(2).pin_memory()
    source.to(pretend.DEVICE, non_blocking=True)
    source += 1
    with pytest.raises(RuntimeError, match="changed while"):
        torch.cuda.synchronize()


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(cuda_device):
    total, factor, graph = torch.ones(2, device=cuda_device), [2], torch.cuda.CUDAGraph()
    with torch.cuda.device(cuda_device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        scaled = total.add_(1) * factor[0]
    assert total.tolist() == [1, 1]
    factor[0] = 100
    graph.replay()
    graph.replay()
    assert (total.tolist(), scaled.tolist()) == ([3, 3], [6, 6])


@pytest.mark.parametrize("wait", [lambda x: x.tolist(), lambda x: x.new_tensor([1]), lambda x: x[x > 0]])
def test_a_capture_refuses_copies_and_waits(pretend, wait):
    x = torch.ones(2, device=pretend.DEVICE)
    with pytest.raises(RuntimeError, match="graph cannot hold"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)
