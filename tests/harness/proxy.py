"""A forward proxy, which is the only way to the hosts that it knows."""

from urllib.parse import urlsplit

from harness.gate import Gate, Relay


class Forward(Relay):
    def ask_store(self, body):
        url = urlsplit(self.path)
        self.path = url.path + f"?{url.query}" * bool(url.query)
        if url.hostname not in self.server.hosts:
            return 502, [("Content-Length", "0")], b""
        return self.ask(self.server.hosts[url.hostname], body)


def forward_proxy(hosts):
    """`hosts` has a port on loopback for each name. It carries plain HTTP."""
    proxy = Gate(None, Forward)
    proxy.hosts, proxy.url = hosts, f"http://127.0.0.1:{proxy.port}"
    return proxy
