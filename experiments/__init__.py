"""The programs behind the manual's figures. They use only subnetlap's public interface.

- `demo.py`: a first look, which needs no data.
- `benchmark/`: speed and memory, beside other libraries.
- `quality/`: how good the uncertainty is on public data.
- `checks/`: that the results are right on stock models, on pretrained ones, and across processes.
- `guides/`: the programs that docs/guides/ walks through.
- `shared/`: their data, models, training and command line.

Run each from the repository's root, as `python -m experiments.FOLDER.NAME`. Each takes `--quick`,
and tests/experiments/ fails for a program that no test runs in that way.
"""
