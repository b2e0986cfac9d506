import pytest
import requests


@pytest.fixture
def offline(monkeypatch):
    """Fails each request before it is sent, and lists the URLs."""
    urls = []

    def refuse(session, method, url, **options):
        urls.append(url)
        raise requests.ConnectionError("There is no network.")

    monkeypatch.setattr(requests.Session, "request", refuse)
    return urls
