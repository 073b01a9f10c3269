"""Editing a saved file's graph, with its checksum made right again."""

import hashlib
import json
import zipfile


def forged(path, edit, target=None):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    graph, manifest = (json.loads(members[name]) for name in ("graph.json", "manifest.json"))
    edit(graph)
    members["graph.json"] = json.dumps(graph).encode()
    manifest["sha256"]["graph.json"] = hashlib.sha256(members["graph.json"]).hexdigest()
    with zipfile.ZipFile(target or path, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return target or path
