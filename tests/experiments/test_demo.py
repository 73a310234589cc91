from experiments import demo


def test_the_demo_beats_one_temperature_under_rotation(tmp_path, capsys):
    demo.main(["--epochs", "4", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "Engine: layerwise\n" in printed and "kron" in printed
    rows = [line.split() for line in printed.splitlines() if line.startswith("rotated 60°")]
    _, scaled, calibrated = ((row[-3], float(row[-2])) for row in rows)
    assert calibrated[0] == scaled[0]
    assert calibrated[1] < 0.8 * scaled[1]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
