"""The app's arguments."""

import inspect

from perdure.adapters import App, Runtime


def test_the_runtimes_settings_are_spelled_out_so_that_a_type_checker_sees_a_typo():
    own = inspect.signature(App).parameters
    assert not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    for name, parameter in inspect.signature(Runtime).parameters.items():
        assert own[name].default == parameter.default
