"""With GPU 1 current. Each runs in a new process, since a context never goes away."""

import pytest
from support.loading import run

WORK = {
    "batches": """
        for number, route in enumerate(ROUTES.values()):
            for batch in first(route(f"{sys.argv[1]}/{number}", 1 << 15, "cuda")):
                assert batch.device == batch["x"].device == torch.device("cuda", 1)
    """,
    "transform": """
        batches = loader(f"{sys.argv[1]}/s", 4, None, transform=lambda batch: batch["x"].cuda())
        assert {x.device.index for x in batches} == {1}
    """,
    "record": """
        with md.record(model := torch.nn.Identity(), f"{sys.argv[1]}/s", ""):
            model(torch.arange(3, device="cuda"))
        assert md.open(f"{sys.argv[1]}/s")[""].tolist() == [0, 1, 2]
    """,
    "offload": """
        x = torch.ones(3, device="cuda", requires_grad=True)
        with md.offload(sys.argv[1], min_bytes=0):
            loss = (2 * x).square().sum()
        assert torch.autograd.grad(loss, x)[0].tolist() == [8, 8, 8]
    """,
}


@pytest.mark.parametrize("work", WORK)
def test_the_callers_gpu_is_used_and_gpu_0_gets_no_context(tmp_path, work):
    code = f"""
        from support.devices import *
        torch.cuda.set_device(1)
        {WORK[work]}
        print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
    """
    assert run(code, tmp_path) == "[False, True]\n"
