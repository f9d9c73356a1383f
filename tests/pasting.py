"""Apply a diagnosis's advice as a user would: from what is on the screen, and nothing else."""

import html
import re
import textwrap

_PLACE = re.compile(r"(.*)  # (cell|In \[\d+\],) line (\d+).*")


def printed_advice(output, containing=""):
    """The words and the blocks of code of the first advice that has these words."""
    *_, card = (data["text/html"] for data in output.displays if "<ol" in data.get("text/html", ""))
    items = (item.partition("</li>")[0] for item in card.split("<li")[1:])
    item = next(each for each in items if containing in each).split("The same in plain code")[0]
    words = " ".join(re.sub(r"<[^>]*>", "", "<" + item.partition("<pre")[0]).split())
    return html.unescape(words), [
        *map(html.unescape, re.findall(r"<pre.*?>(.*?)</pre>", item, re.S))
    ]


def paste(nb, blocks, notebook, cell):
    """Runs what belongs in the notebook, whose one cell is `notebook`. Returns the new `cell`."""
    texts = {"cell": cell, "In": textwrap.dedent(notebook).strip("\n")}
    lines, first = {name: text.split("\n") for name, text in texts.items()}, []
    for line in "\n".join(blocks).split("\n"):
        if line.startswith("%%"):
            lines["cell"][0] = line
        elif place := _PLACE.fullmatch(line):
            own, index = lines[place[2].split()[0]], int(place[3]) - 1
            own[index] = re.match(" *", own[index])[0] + place[1]
        else:
            first.append(line)
    if (edited := "\n".join(lines["In"])) != texts["In"]:
        nb.run(edited)
    nb.run("\n".join(first))
    return "\n".join(lines["cell"])
