from support.pages import BUCKET_PAGE, blocks, run_page


def test_python_blocks_run(s3, tmp_path, monkeypatch):
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    page = tmp_path / BUCKET_PAGE.name
    page.write_text(BUCKET_PAGE.read_text(encoding="utf-8").replace("s3://bucket", s3.new_url()), encoding="utf-8")
    assert blocks(page, "python")
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr
