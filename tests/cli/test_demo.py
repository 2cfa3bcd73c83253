import json

from mmsmile.cli import main


def test_the_demo_reaches_60_ap50_on_base_and_novel_classes(tmp_path, capsys):
    assert main(["demo", "--work-dir", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["nAP50"] >= 60
    assert results["bAP50"] >= 60
    assert f"{results['nAP50']:.2f}" in capsys.readouterr().out
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == results["test_images"] == 100
    assert [point["iter"] > 0 for point in results["curve"]] == [True] * 4
    assert results["curve"][-1]["nAP50"] == results["nAP50"]
    assert "bAP50 forgotten" in (tmp_path / "report.html").read_text()
