from experiments import demo


def test_the_demo_runs_layerwise_and_writes_its_figure(tmp_path, capsys):
    demo.main(["--size", "40", "--epochs", "2", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "Engine: layerwise\n" in printed
    assert printed.count("plain network") == len(demo.ANGLES)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
