from support.pages import HEAVY_PAGE, blocks, run_page


def test_python_blocks_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")  # no test starts Ray: see test_ray.py
    assert blocks(HEAVY_PAGE, "python")
    done = run_page(HEAVY_PAGE, tmp_path)
    assert done.returncode == 0, done.stderr
