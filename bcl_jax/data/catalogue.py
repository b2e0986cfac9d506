"""Original files through the catalogue, checksums and cache of tensorflow-datasets (TFDS).

TFDS cannot prepare these data sets without TensorFlow, and its downloader has no time-out and
retries for minutes. So only its addresses, sums and cache layout are used.
"""

import concurrent.futures
import hashlib
import http.client
import logging
import os
import threading
import urllib.request
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bcl_jax.errors import UserError

TIMEOUT_SECONDS = 6.0

_log = logging.getLogger(__name__)


def cached_files(name: str, filenames: Sequence[str]) -> list[Path]:
    """The checked paths of a data set's files in TFDS's cache. Missing ones are downloaded."""
    import tensorflow_datasets as tfds  # Takes a second, which local files need not wait for.
    from tensorflow_datasets.core.download import resource

    # TFDS reads the variable only once, as it is imported.
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR") or None)
    downloads = Path(builder.data_dir_root).expanduser() / "downloads"
    urls = {info.filename: url for url, info in builder.url_infos.items()}

    def cached(filename: str) -> Path:
        url = urls[filename]
        info = builder.url_infos[url]
        entry = resource.get_dl_fname(url, info.checksum)
        path = downloads / name / entry
        # Older versions of TFDS kept all data sets' files in one folder.
        for known in filter(Path.is_file, (path, downloads / entry)):
            if hashlib.sha256(known.read_bytes()).hexdigest() != info.checksum:
                raise UserError(
                    f"{known} is damaged: its checksum is not that of {filename}. "
                    f"Delete it, then run `bcl-jax prepare {name}`."
                )
            return known
        content = _download(name, url, info)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
        partial.write_bytes(content)
        partial.replace(path)
        resource.write_info_file(url, tfds.core.Path(path), name, filename, info)
        return path

    try:
        return [cached(filename) for filename in filenames]
    except OSError as error:
        raise UserError(
            f"Cannot use the cache in {downloads}: {error}. Set TFDS_DATA_DIR to another folder."
        ) from None


def _download(name: str, url: str, info: Any) -> bytes:
    _log.info("Downloading %s", url)
    try:
        with _open(url) as response:
            content = response.read(info.size + 1)
    except (OSError, http.client.HTTPException) as error:
        cause = str(error) or "no answer"
    else:
        if hashlib.sha256(content).hexdigest() == info.checksum:
            return content
        cause = "what arrived has the wrong checksum"
    raise UserError(
        f"There is no local copy of {name}, and {url} could not be downloaded ({cause}). Either\n"
        f"  run `bcl-jax prepare {name}` where there is a network,\n"
        "  give a folder of the original files with --config.data.dir=FOLDER, or\n"
        "  add :quick to the config, to run on the bundled MNIST sample."
    )


def _open(url: str) -> http.client.HTTPResponse:
    """`urlopen` with a deadline. Its time-out skips the name look-up and restarts per address."""
    opened: concurrent.futures.Future[http.client.HTTPResponse] = concurrent.futures.Future()

    def connect() -> None:
        try:
            opened.set_result(urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    return opened.result(TIMEOUT_SECONDS)
