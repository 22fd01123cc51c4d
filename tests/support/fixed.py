"""The real application before a fleet that a test or a benchmark brings along."""

from shardline.gateway.http.app import create_app
from shardline.gateway.models.catalog import Catalog
from shardline.gateway.models.listing import Listing
from shardline.gateway.models.service import Service


def fixed_app(api, checkpoint, text, constraints, fleet, geometry=None):
    catalog = Catalog(None, None, 0)
    catalog.relist([Listing(api.model_name(checkpoint.path), None, api.aliases)])
    model = catalog.only
    model.service = Service(api, checkpoint, text, constraints, fleet, model.metrics, geometry)
    model.status = "loaded"
    return create_app(api, catalog)
