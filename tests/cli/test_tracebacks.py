"""An exception in a user's module keeps its traceback. A config error prints one line."""

import runpy
from functools import partial

import pytest

from mmsmile.config.build import build_detector
from mmsmile.utils.error_handling import run_with_error_handling

PLUGIN_SOURCE = """
from mmdet.registry import MODELS

@MODELS.register_module(force=True)
class FailingModule:
    def __init__(self):
        {statement}
"""


@pytest.mark.parametrize("directory", ["project", "site-packages"])
@pytest.mark.parametrize("statement", ["{}['key']", "int('text')", "open('/absent/file')"])
def test_the_failing_line_is_shown(tmp_path, capsys, directory, statement):
    path = tmp_path / directory / "plugin.py"
    path.parent.mkdir()
    path.write_text(PLUGIN_SOURCE.format(statement=statement))
    runpy.run_path(str(path))
    assert run_with_error_handling(partial(build_detector, {"type": "FailingModule"})) == 1
    stderr = capsys.readouterr().err
    assert f'File "{path}", line 7, in __init__' in stderr
    assert statement in stderr


@pytest.mark.parametrize("config", [{"type": "Absent"}, {"type": "L1Loss", "absent": 1}])
def test_a_config_error_has_no_traceback(capsys, config):
    assert run_with_error_handling(partial(build_detector, config)) == 1
    assert capsys.readouterr().err.startswith("error: The config's model cannot be built")
