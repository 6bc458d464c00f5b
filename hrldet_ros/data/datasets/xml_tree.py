"""XML parsing that records each element's line number, for error messages."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from hrldet_ros.common.errors import HrldetError


def parse_xml(path: Path) -> Element:
    """Return the root. Each element has the attribute `line`, which ElementTree does not keep."""
    content = path.read_bytes()
    blank_line_count = content[: len(content) - len(content.lstrip())].count(b"\n")
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        attributes["line"] = str(blank_line_count + parser.CurrentLineNumber)
        builder.start(tag, attributes)

    parser.buffer_text = True
    parser.StartElementHandler = start_element
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    try:
        parser.Parse(content.lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise HrldetError(f"{path}: not readable XML ({error})") from error
    return builder.close()
