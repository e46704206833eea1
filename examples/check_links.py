"""Print the broken links of some web pages: python check_links.py URL..."""

import re
import sys
from html import unescape
from urllib.parse import urldefrag, urljoin

import httpx

from orchestrator import Drop, Omni, Stage


class HttpStage(Stage):
    """A stage with one client, and so one pool of connections, in each worker."""

    def __init__(self):
        self.client = httpx.AsyncClient(follow_redirects=True)

    async def close(self):
        await self.client.aclose()


class FindLinks(HttpStage):
    async def process(self, request):
        page = (await self.client.get(request.input)).raise_for_status()
        hrefs = re.findall(r'href="([^"]+)', page.text)
        links = {urldefrag(urljoin(str(page.url), unescape(href))).url for href in hrefs}
        return sorted(link for link in links if link.startswith(("http:", "https:")))


class CheckLink(HttpStage):
    async def process(self, request):
        try:
            async with self.client.stream("GET", request.input) as reply:
                problem = reply.status_code if reply.is_error else None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = type(error).__name__
        # Under for_each, a Drop takes only this item out of the list.
        return f"{request.input} ({problem})" if problem else Drop("the link works")


stages = [
    FindLinks,
    {"stage_type": CheckLink, "for_each": True, "runtime": {"max_concurrency": 16}},
]
with Omni(stages) as omni:
    for page in omni.generate(sys.argv[1:]):
        print(page.prompt, page.error or ", ".join(page.value) or "has no broken links")
