"""Take apart and put together the zip files of Stable-Baselines3."""

import base64
import io
import json
import zipfile


def members(content):
    archive = zipfile.ZipFile(io.BytesIO(content))
    return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_pickle(content, key, payload):
    parts = members(content)
    data = json.loads(parts["data"]) | {key: {":serialized:": base64.b64encode(payload).decode()}}
    return zipped(parts | {"data": json.dumps(data)})
