"""An MCP server over stdio that searches a folder of Markdown files: `python library.py FOLDER`."""

import re
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

FOLDER = Path(sys.argv[1])
server = MCPServer("library", log_level="ERROR")


def paragraphs():
    """Each paragraph of prose, with the name of its file."""
    for path in sorted(FOLDER.glob("*.md")):
        prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
        for paragraph in prose.split("\n\n"):
            if not paragraph.lstrip().startswith(("#", "|")):
                yield path.name, " ".join(paragraph.split())


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def search(query: str) -> str:
    """Find the three paragraphs that use the query's words most. Each line is `file: paragraph`."""
    words = re.findall(r"\w+", query.lower())
    scored = [(sum(map(text.lower().count, words)), name, text) for name, text in paragraphs()]
    best = sorted(scored, reverse=True)[:3]
    return "\n".join(f"{name}: {text}" for score, name, text in best if score) or "library: Nothing was found."


if __name__ == "__main__":
    server.run()
