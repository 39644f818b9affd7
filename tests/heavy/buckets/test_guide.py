import shlex

from support.cli import output
from support.pages import ROOT, blocks

import memmapdict as md

PAGE = ROOT / "docs" / "guides" / "many-machines.md"


def test_the_shards_of_the_guide_are_copied_and_read_back(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in s3.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    url, names = s3.new_url(), {}
    to_disk, to_bucket = (block for block in blocks(PAGE, "sh") if block.startswith("memmapdict copy"))

    exec("\n".join(blocks(PAGE, "python")), names)
    output(*shlex.split(to_disk.replace("/scratch", "scratch"))[1:])
    output(*shlex.split(to_bucket.replace("s3://bucket", url))[1:])
    exec(blocks(PAGE, "py")[-1].replace("s3://bucket", url), names)

    written = md.concat("shards/part_")["x"].tolist()
    assert len(written) == 800
    assert names["data"]["x"].tolist() == md.concat("scratch/shards/part_")["x"].tolist() == written
