from .errors import *
from .jacobians.front import jacobian, plan
from .subnet import Subnet
