"""Parsing an XML file into elements with line numbers."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.formats.context import ReadContext

ElementLocations = dict[Element, SourceLocation]

# Templates often write a blank line before the declaration, which XML forbids. Moving it behind keeps the line numbers.
_INDENTED_DECLARATION = re.compile(rb"\A((?:\xef\xbb\xbf)?)(\s+)(<\?xml[^>]*>)")


def read_xml(path: Path, context: ReadContext) -> tuple[Element, ElementLocations]:
    """Return the root of the file at `path`, and each element's location. Tags are in lower case."""
    data = _INDENTED_DECLARATION.sub(rb"\1\3\2", context.filesystem.read_bytes(path))
    builder = TreeBuilder()
    parser = expat.ParserCreate()  # ElementTree's parser does not expose line numbers
    locations: ElementLocations = {}

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        locations[builder.start(tag.lower(), attributes)] = SourceLocation(path, parser.CurrentLineNumber)

    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise DatasetError(SourceLocation(path, error.lineno), f"not valid XML: {cause}.") from error
    except (LookupError, ValueError) as error:  # an encoding that expat does not support
        raise DatasetError(SourceLocation(path, 1), f"{error}. Save the file as UTF-8.") from error
    return builder.close(), locations
