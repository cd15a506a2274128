"""OpenAI's own client, for a server on loopback."""

import openai

from tests.support.processes import PATIENCE_SECONDS


def client_of(url, key="none"):
    """It doesn't retry, so that tests see each error, and takes no proxy from the environment."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE_SECONDS, http_client=direct)
