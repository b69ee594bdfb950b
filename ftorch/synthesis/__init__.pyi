from .caster import RayCaster as RayCaster
from .reduction import reduce_mesh as reduce_mesh
from .templates import render_templates as render_templates
from .vehicles import VEHICLES as VEHICLES
from .vehicles import resolve_meshes as resolve_meshes
from .vehicles import vehicle as vehicle
