"""A service that keeps each product's latest price, and serves it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException

import topicwire


def create_app(client: topicwire.Client, topic: str) -> FastAPI:
    prices: dict[str, float] = {}

    async def handle(record: topicwire.Record) -> None:
        price = record.json()
        prices[price["product"]] = price["amount"]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        consumer = client.start(handle, topics=topic, broadcast="prices", start="earliest")
        async with consumer:
            app.state.consumer = consumer
            app.state.loading = asyncio.create_task(consumer.caught_up())
            yield
            app.state.loading.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.get("/ready")
    async def ready() -> None:
        consumer: topicwire.Consumer = app.state.consumer
        if not (consumer.is_ready and app.state.loading.done()):
            raise HTTPException(503, str(consumer.last_error or "loading"))

    @app.get("/prices/{product}")
    async def get_price(product: str) -> float:
        if product not in prices:
            raise HTTPException(404)
        return prices[product]

    return app


app = create_app(topicwire.Client(os.getenv("TOPICWIRE_SERVER", "localhost:50051")), "prices")
