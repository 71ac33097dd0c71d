"""The newest Python SDK, told only the domain. It reads its trusted CAs once, hence a process."""

import asyncio
import logging
import os
import ssl
import unittest

import httpx
from e2b import AsyncSandbox, Sandbox, SandboxNotRunningException


class OverTls(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        assert {name for name in os.environ if "E2B" in name} == {"E2B_API_KEY", "E2B_DOMAIN"}
        cls.sandbox = Sandbox.create(timeout=3600)
        trust = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])
        cls.browser = cls.enterClassContext(httpx.Client(verify=trust, timeout=None))

    def test_the_api_and_envd_are_spoken_to_in_h2(self):
        # The transport's log: that of httpx, above it, says HTTP/1.1 whatever was spoken.
        with self.assertLogs("pyqwest", logging.DEBUG) as logs:
            assert self.sandbox.get_info().sandbox_domain == os.environ["E2B_DOMAIN"]
            assert self.sandbox.is_running()
        answers = [line for line in logs.output if '"HTTP/' in line]
        assert ['"HTTP/2' in line for line in answers] == [True, True], logs.output

    def test_files_go_up_and_down(self):
        data = os.urandom(4 << 20)
        self.sandbox.files.write("data", data)
        assert self.sandbox.files.read("data", format="bytes") == data
        assert b"".join(self.sandbox.files.read("data", format="stream")) == data
        assert self.browser.get(self.sandbox.download_url("data")).content == data

    def test_get_host_is_a_url_that_works(self):
        self.sandbox.files.write("site/index.html", "hello")
        script = "python3 -u -m http.server 8000 --directory site"
        site = self.sandbox.commands.run(script, background=True, timeout=0)
        assert next(iter(site))[0].startswith("Serving")
        assert self.browser.get(f"https://{self.sandbox.get_host(8000)}/").text == "hello"

    def test_input_and_output_stream_at_once(self):
        async def scenario():
            commands = (await AsyncSandbox.connect(self.sandbox.sandbox_id)).commands
            heard = asyncio.Queue()
            cat = await commands.run("cat", background=True, stdin=True, on_stdout=heard.put)
            async with commands.stream_input(cat.pid) as stdin:
                for line in ["one\n", "two\n"]:
                    await stdin.send(line)
                    assert await heard.get() == line
            await cat.close_stdin()
            assert (await cat.wait()).exit_code == 0

        asyncio.run(scenario())

    def test_a_kill_breaks_the_streams_of_that_sandbox_alone(self):
        (child,) = self.sandbox.fork()
        lost = child.commands.run("sleep infinity", background=True, timeout=0)
        kept = self.sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0)
        assert child.kill()
        with self.assertRaises(SandboxNotRunningException):
            lost.wait()
        kept.send_stdin("alive\n")
        assert kept.wait().stdout == "alive\n"


if __name__ == "__main__":
    unittest.main()
