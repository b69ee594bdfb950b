from . import clouds as clouds
from . import mesh as mesh
from . import poses as poses
from . import sensors as sensors
from . import symmetries as symmetries
