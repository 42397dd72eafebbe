"""Run it with `pytest`, while a topicwire server is at TOPICWIRE_SERVER."""

import asyncio
import json
import os
import socket
import uuid

from fastapi.testclient import TestClient
from service import create_app

import topicwire

client = topicwire.Client(os.getenv("TOPICWIRE_SERVER", "localhost:50051"))


def set_price(topic: str, product: str, amount: float) -> None:
    value = json.dumps({"product": product, "amount": amount})
    asyncio.run(client.produce(topicwire.Output(topic, value, key=product)))


def test_it_serves_the_latest_price() -> None:
    topic = f"prices-{uuid.uuid4()}"
    asyncio.run(client.create_topic(topic))
    set_price(topic, "tea", 2.5)
    app = create_app(client, topic)
    with TestClient(app) as http:
        assert http.portal
        set_price(topic, "tea", 3)
        # It returns once every record that is in the topic now is handled, so no test has to sleep.
        http.portal.call(app.state.consumer.caught_up)
        assert http.get("/ready").status_code == 200
        assert http.get("/prices/tea").json() == 3
        assert http.get("/prices/coffee").status_code == 404


def test_it_is_not_ready_without_the_server() -> None:
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = topicwire.Client(f"127.0.0.1:{closed.getsockname()[1]}")
        with TestClient(create_app(nowhere, "prices")) as http:
            assert http.get("/ready").status_code == 503
