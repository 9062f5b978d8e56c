"""Reads the public surface off the code, for the tests that pin it and that compare the manual with it."""

import contextlib
import inspect
import io
import operator
import re

import p2pavg
from p2pavg import cli

COMMANDS = tuple(cli.COMMANDS)


def signature_of(name):
    """Of an export such as "DHT" or "DHT.store", as a caller writes it: without `self` and annotations."""
    signature = inspect.signature(operator.attrgetter(name)(p2pavg))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<([\w.]+): [^>]+>", r"\1", text)  # an enum's member


def flags_of(command):
    """Those that `p2pavg COMMAND --help` lists."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.parse([command, "--help"])
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", output.getvalue(), re.MULTILINE)
    return {flag for entry in entries for flag in re.findall(r"(?<!\S)-[\w-]+", entry)}
