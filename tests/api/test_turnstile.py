import asyncio

from shardline.gateway.http.turnstile import Turnstile


def test_a_probe_overtakes_a_burst_and_running_requests_hold_no_place():
    begun = []

    async def burst():
        everyone = asyncio.Barrier(101)

        async def app(scope, receive, send):
            begun.append(scope["method"])
            await everyone.wait()

        gate = Turnstile(app)
        await asyncio.gather(*(gate({"method": x}, None, None) for x in ["POST"] * 100 + ["GET"]))

    asyncio.run(burst())
    assert begun.index("GET") <= 2
