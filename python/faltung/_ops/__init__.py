"""The ops, one module per family. Each is written once, and serves as function and as method."""

from faltung._ops.arithmetic import *
from faltung._ops.assemble import *
from faltung._ops.compare import *
from faltung._ops.complex_parts import *
from faltung._ops.convert import *
from faltung._ops.distances import *
from faltung._ops.factories import *
from faltung._ops.interop import *
from faltung._ops.ordering import *
from faltung._ops.picking import *
from faltung._ops.products import *
from faltung._ops.random import *
from faltung._ops.reduce import *
from faltung._ops.spectral import *
from faltung._ops.unary import *
from faltung._ops.views import *
