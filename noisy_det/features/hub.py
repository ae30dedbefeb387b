"""Files of pretrained models on the Hugging Face hub."""

from pathlib import Path

from ..utils.errors import UsageError
from ..utils.messages import logger


def fetch_hub_file(repository: str, file_name: str) -> Path:
    """Return a file's path in the hub's local cache. The network is used only if the file is not there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(cached_path := try_to_load_from_cache(repository, file_name), str):
            return Path(cached_path)
        logger.info(f"Downloading {file_name} of {repository} from the Hugging Face hub.")
        return Path(hf_hub_download(repository, file_name))
    except Exception as error:  # The hub's client also raises the errors of whichever HTTP library it uses.
        raise UsageError(f"{file_name} of {repository} did not download ({type(error).__name__}).") from error
